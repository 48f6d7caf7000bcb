"""Answers as people see them: tables, charts, pictures and the live screen. It changes no run by itself."""
