"""An agent takes up a new fleet file or new code, while its workers go on serving."""
