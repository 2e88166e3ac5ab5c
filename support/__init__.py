"""The plumbing, with a file for each job. Nothing here is from either paper."""
