kind: ctc
