from zlink_trio.http.options import HttpOptions
from zlink_trio.objects.options import ObjectOptions


class StreamOptions(HttpOptions, ObjectOptions):
    pass
