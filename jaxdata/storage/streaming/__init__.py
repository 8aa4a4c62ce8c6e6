"""Reads objects on S3, GCS and web servers by range. docs/buckets.md describes the behaviour."""
