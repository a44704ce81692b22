from benchmarks import plain


def run(job, path, rows):
    getattr(plain, job)(path, rows)
    return 0
