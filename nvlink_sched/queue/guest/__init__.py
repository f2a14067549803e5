"""The programs that run in a tenant's guests. ``queue.user_data`` takes them there.

They use only the standard library, and run on Python 3.6, which is what cloud-init has on RHEL 8.
"""
