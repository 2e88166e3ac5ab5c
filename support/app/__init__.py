"""The command lines, statistics, pages and pictures, and all else that calls data.py."""
