"""The backend for other engines' servers, which take text and speak OpenAI's API."""
