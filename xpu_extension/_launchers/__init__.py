"""Launchers run plans. They know nothing about any particular op."""
