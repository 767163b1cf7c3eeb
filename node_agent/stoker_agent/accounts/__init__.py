"""The lead's books: API keys, what each has used, and what that cost."""
