"""Tool calls as each family of models writes them: in prompts, in answers and as grammars."""
