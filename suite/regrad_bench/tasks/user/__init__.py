"""Running a `Task` that a user wrote."""
