"""The trainers. These run only with the current releases."""
