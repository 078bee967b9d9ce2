"""Attempt outcomes, and their effects on deliveries and endpoints."""
