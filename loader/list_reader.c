#include "loader/list_reader.h"

#include "bundle/read_values.h"
#include "loader/request.h"

static const Reads *find_answer(const ListReader *reader, Digest list) {
    for (size_t i = 0; i < reader->answer_count; i++)
        if (digest_equal(reader->answers[i].digests.list, list)) return &reader->answers[i];
    return NULL;
}

const char *list_reader_recall(const ListReader *reader, Digest list) {
    const Reads *answer = find_answer(reader, list);
    return answer ? answer->values : NULL;
}

static Status ask(ListReader *reader, const char *list, megaaot_request *candidate, Reads *answer) {
    const megaaot_request *request = reader->request;
    candidate->is_candidate = true;
    const int result = request->read(list, candidate, request->read_user);
    TRY_PREFIXED(request_usable(candidate), "the reader of '%s' failed: ", request->identity.name);
    if (result)
        return FAILURE(STATUS_INVALID, "the reader of '%s' gave up with %d; see its own error",
                       request->identity.name, result);
    TRY(read_values_write(reader->pool, candidate->identity.fields, candidate->identity.field_count,
                          &answer->values));
    answer->digests.values = digest_of(bytes_of_string(answer->values));
    APPEND(reader->pool, reader->answers, reader->answer_count, *answer);
    return STATUS_OK;
}

Status list_reader_evaluate(ListReader *reader, const char *list, Reads *now) {
    *now = (Reads){.digests.list = digest_of(bytes_of_string(list))};
    const Reads *known = find_answer(reader, now->digests.list);
    Status status = STATUS_OK;
    if (known) {
        *now = *known;
    } else {
        megaaot_request *candidate;
        TRY(request_from_key((Digest){{0}}, &candidate));
        status = ask(reader, list, candidate, now);
        megaaot_request_free(candidate);
    }
    now->list = list;
    return status;
}
