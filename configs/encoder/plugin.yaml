# An encoder from a plug-in, with none of the native ones' settings. Name it with encoder.kind=.
kind: ???
