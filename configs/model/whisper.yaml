kind: whisper
