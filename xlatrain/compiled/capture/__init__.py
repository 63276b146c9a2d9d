"""Deciding whether Python that ran once can stand for every step."""
