"""Reads and writes files, wherever they lie: file trees, clients, ranges and look-ahead."""
