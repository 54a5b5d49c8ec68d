"""`rdmad.start_job()` and `rdmad-job`. Ray has its tests in frameworks/test_ray_job.py."""
