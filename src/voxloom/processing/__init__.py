"""Work on whole clouds and files, as the commands do it."""
