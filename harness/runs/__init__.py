"""What is stored: run folders, the output folder that lists them, and the results read from both."""
