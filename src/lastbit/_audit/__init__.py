"""Auditing a call: its errors, its verdict, its findings and their advice."""
