from concurrent.futures import ThreadPoolExecutor

from django.db import connection


def run_in_thread(action):
    def run():
        try:
            return action()
        finally:
            connection.close()

    pool = ThreadPoolExecutor(1)
    future = pool.submit(run)
    pool.shutdown(wait=False)
    return future
