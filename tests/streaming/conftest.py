from hub_support import hub
from servers import moto, no_pauses, s3, web

__all__ = ["hub", "moto", "no_pauses", "s3", "web"]
