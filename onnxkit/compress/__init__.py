"""The passes that trade accuracy for size or speed, and the search that they share."""
