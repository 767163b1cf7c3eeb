"""The console. `figures`, `drawing` and `panels` are pure and need no Textual; `widgets` and `screens` show them."""
