"""Apply a saved model to new participants and new sites."""
