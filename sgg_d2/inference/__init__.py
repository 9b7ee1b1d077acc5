"""Running a trained model on images: one at a time in Python, or as a job that can be resumed."""
