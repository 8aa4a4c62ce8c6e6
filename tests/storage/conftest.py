from servers import clock, moto, no_pauses, s3, web
from vendor_support import start

__all__ = ["clock", "moto", "no_pauses", "s3", "start", "web"]
