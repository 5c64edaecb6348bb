"""Compiles Triton functions with no GPU. triton.c runs this package in the user's Python.

A kernel's code depends on whatever its file's top level computed, from any module, file, variable
or program. So the revision doesn't hold those inputs. It holds their outcome: the file is imported
where it lies, and each kernel is described by the values that it can reach. A compile imports the
file again, goes on only if the description is the same, and refuses what is read after that.

start       loads these modules from the command line
main        the two commands
compiler    Triton itself: its settings, and the tools that it uses
source      imports the user's file
gpu         answers that file's questions about the GPU
values      describes what a kernel can reach
watch       refuses what Python reads while Triton's front end runs
parameters  the manifest's signature and defines
reach       which pointers a kernel may write through
"""
