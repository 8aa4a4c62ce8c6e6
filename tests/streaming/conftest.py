from servers import moto, no_pauses, s3, web

__all__ = ["moto", "no_pauses", "s3", "web"]
