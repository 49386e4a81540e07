"""A trained model in use: measured, applied to new images, and exported."""
