# Keeps the ranks that `megaaot record --ranks` plays from harming the real job's files. tracer.h runs
# a trainer, and stops it at each of the calls in calls.h. judge.h decides on those, and set_aside.h
# hides what the trainer has made.
load("//tools/bazel:folder.bzl", "folder_library")

folder_library(
    visibility = ["//tools/command:__pkg__"],
    deps = ["//base"],
)
