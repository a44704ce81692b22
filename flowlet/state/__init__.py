"""Keyed state: tables that know what has changed, and can outgrow memory."""
