from hub_support import hub
from servers import clock, moto, no_pauses, s3, web

__all__ = ["clock", "hub", "moto", "no_pauses", "s3", "web"]
