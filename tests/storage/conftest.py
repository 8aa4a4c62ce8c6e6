from servers import clock, moto, no_pauses, s3, web

__all__ = ["clock", "moto", "no_pauses", "s3", "web"]
