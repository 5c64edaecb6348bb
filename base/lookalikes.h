// What gets into a file that was pasted from a page or a chat, or checked out badly, and can't be
// seen for what it is in a parser's message.
#ifndef BASE_LOOKALIKES_H
#define BASE_LOOKALIKES_H

// Each returns a phrase that names the thing and its cure, or NULL.

// The first character in the text's first line that only looks like ASCII, or like nothing.
const char *lookalike_character(const char *text);
// A line, anywhere in the text, that Git, Markdown or a word processor put there.
const char *lookalike_line(const char *text);

#endif
