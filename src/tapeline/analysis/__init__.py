"""One module or folder for each question. An analysis returns rows, and prints nothing."""
