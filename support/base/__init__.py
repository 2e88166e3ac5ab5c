"""What any program needs: messages, files, tables, flags, devices and downloads."""
