"""Text and sound, as the data that models are run on."""
