"""The panel's addresses."""

from django.urls import path

from nvlink_sched.dashboard.project import dialogs, views

urlpatterns = [
    path("", views.Flavors.as_view(), name="index"),
    path("flavors/<str:flavor_id>/launch/", dialogs.Launch.as_view(), name="launch"),
    path("flavors/<str:flavor_id>/queue/", dialogs.Submit.as_view(), name="submit"),
    path("servers/", views.Servers.as_view(), name="servers"),
    path("jobs/", views.Jobs.as_view(), name="jobs"),
    path("jobs/past/", views.PastJobs.as_view(), name="past_jobs"),
    path("jobs/<uuid:job_id>/", views.Job.as_view(), name="job"),
    path("jobs/<uuid:job_id>/extend/", dialogs.Extend.as_view(), name="extend"),
    path("reservations/", views.Reservations.as_view(), name="reservations"),
    path("reservations/new/", dialogs.Reserve.as_view(), name="reserve"),
]
