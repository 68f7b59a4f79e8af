def length(answer, row):
    return len(answer)
