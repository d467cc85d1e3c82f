"""Decides which rows make up each batch, and reads them ahead."""
