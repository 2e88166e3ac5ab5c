"""From users' files to records, and the files of a prepared folder."""
