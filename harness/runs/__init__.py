"""What is stored: run folders, and the output folder that lists them."""
