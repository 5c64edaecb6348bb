// Making the files of the local tier's directory.
#ifndef CACHE_LOCAL_FILE_H
#define CACHE_LOCAL_FILE_H

// Opens the file `name`, and makes it if it is absent. What root makes goes to the directory's
// owner, who could otherwise no longer write there after an administrator's clean-up. Returns -1
// and sets errno, as open does.
int local_file_open(const char *directory, const char *name, int flags);

#endif
