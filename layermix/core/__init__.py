"""What every other part stands on: errors, files, processes, rows and sites."""
