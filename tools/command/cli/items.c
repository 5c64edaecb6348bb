#include "tools/command/cli/items.h"

const char *item_text(const Item *item) { return item_is_null(item) ? "" : item->text; }

Value item_value(const Item *item) {
    Value value;
    if (item_is_null(item)) return value_string(NULL);
    if (!item->quoted && value_parse(item->text, &value) == STATUS_OK) return value;
    return value_string(item->text);
}

const char *text_at(const Item *mapping, const char *name) {
    return item_text(item_member(mapping, name));
}

double number_at(const Item *mapping, const char *name) {
    const Value value = item_value(item_member(mapping, name));
    return value_is_number(value) ? value_real(value) : 0;
}

void item_write_json(Json *json, const char *name, const Item *item) {
    if (item->kind == ITEM_MAPPING) {
        json_begin_object(json, name);
        for (size_t i = 0; i < item->count; i++)
            item_write_json(json, item->members[i].name->text, item->members[i].value);
        json_end_object(json);
    } else if (item->kind == ITEM_LIST) {
        json_begin_array(json, name);
        for (size_t i = 0; i < item->count; i++) item_write_json(json, NULL, item->items[i]);
        json_end_array(json);
    } else {
        json_value(json, name, item_value(item));
    }
}
