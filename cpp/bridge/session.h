// llama.cpp's chat layer: a conversation as a prompt, and a reply as reasoning, answer and tool calls.
#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "chat.h"

namespace ggsteer {

class Template {
public:
    // `source` is Jinja, or without `is_jinja` the name of one of llama.cpp's built-in templates. If it is empty, the
    // model's own is taken. `bos` and `eos` count only where there is no model.
    Template(const llama_model* model, const std::string& source, bool is_jinja, const std::string& bos,
             const std::string& eos)
        : native(common_chat_templates_init(model, source, bos, eos)),
          vocabulary(model ? llama_model_get_vocab(model) : nullptr),
          uses_jinja(is_jinja),
          can_think(is_jinja && common_chat_templates_support_enable_thinking(native.get())),
          calls_in_parallel(common_chat_templates_get_caps(native.get()).value("supports_parallel_tool_calls", false)) {}

    common_chat_templates_ptr native;
    const llama_vocab* vocabulary;
    bool uses_jinja, can_think, calls_in_parallel;
};

// As in a request to llama-server. Lists, schemas and the variables' values are JSON.
struct Conversation {
    std::string messages, tools, tool_choice, json_schema;
    std::map<std::string, std::string> variables;
    bool thinks;
    bool continues;  // the last message, which is the assistant's
    bool opens_reply;
    bool calls_in_parallel;  // if the template can
};

class Session {
public:
    Session(const Template& chat_template, const Conversation& conversation)
        : native(chat_template.native.get(), chat_template.vocabulary, inputs(chat_template, conversation)),
          vocabulary(chat_template.vocabulary) {
        news();  // what a continued message already holds is not part of the reply
    }

    // Both give the reasoning and the answer that are new since the last call. `token` is -1 unless `text` is its piece.
    std::pair<std::string, std::string> feed(const std::string& text, llama_token token) {
        common_chat_input chunk;
        chunk.append(text, token);
        native.feed(chunk);
        return news();
    }

    std::pair<std::string, std::string> finish() {
        native.finish();
        return news();
    }

    common_chat_session native;
    const llama_vocab* vocabulary;

private:
    static common_chat_templates_inputs inputs(const Template& chat_template, const Conversation& conversation) {
        common_chat_templates_inputs result;
        result.messages = common_chat_msgs_parse_oaicompat(common_json::parse(conversation.messages));
        result.tools = common_chat_tools_parse_oaicompat(common_json::parse(conversation.tools));
        result.tool_choice = common_chat_tool_choice_parse_oaicompat(conversation.tool_choice);
        result.parallel_tool_calls = chat_template.calls_in_parallel && conversation.calls_in_parallel;
        result.json_schema = conversation.json_schema;
        result.chat_template_kwargs = conversation.variables;
        result.use_jinja = chat_template.uses_jinja;
        result.reasoning_format = COMMON_REASONING_FORMAT_DEEPSEEK;
        result.enable_thinking = conversation.thinks;
        result.add_generation_prompt = conversation.opens_reply && !conversation.continues;
        if (conversation.continues) result.continue_final_message = COMMON_CHAT_CONTINUATION_AUTO;
        return result;
    }

    static std::string unsent(const std::string& text, size_t& sent) {
        const size_t start = std::exchange(sent, std::max(sent, text.size()));
        return start < text.size() ? text.substr(start) : "";
    }

    std::pair<std::string, std::string> news() {
        return {unsent(native.msg().reasoning_content, sent_reasoning_), unsent(native.msg().content, sent_answer_)};
    }

    size_t sent_reasoning_ = 0, sent_answer_ = 0;
};

}  // namespace ggsteer
