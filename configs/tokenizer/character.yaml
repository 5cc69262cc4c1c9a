kind: character
