package threadexport

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

func writeJSON(thread *pb.ThreadExport) ([]byte, error) {
	data, err := protojson.Marshal(thread)
	if err != nil {
		return nil, err
	}
	// protojson varies its white space on purpose.
	var indented bytes.Buffer
	err = json.Indent(&indented, data, "", "  ")
	return append(indented.Bytes(), '\n'), err
}

// readJSON goes by meaning, so that a file may be reformatted. It refuses an
// unknown or a repeated field, which a reader would see and no hash covers.
func readJSON(text string) (*Export, error) {
	var outline struct {
		Format, Workflow string
		Posts            []json.RawMessage
	}
	err := json.Unmarshal([]byte(text), &outline)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return nil, fmt.Errorf("line %d is not valid JSON: %w", 1+strings.Count(text[:syntax.Offset], "\n"), err)
	}
	if outline.Format != version {
		return nil, errNoExport
	}
	if err := registry.CheckName(outline.Workflow); err != nil {
		return nil, fmt.Errorf("the workflow was changed: %w", err)
	}

	e, thread := &Export{Workflow: outline.Workflow}, &pb.ThreadExport{}
	for i, raw := range outline.Posts {
		post := &pb.Post{}
		if err := protojson.Unmarshal(raw, post); err != nil {
			e.fault = &registry.ThreadError{Number: uint64(i + 1), Fault: "was changed: it has a field that is unknown, repeated or malformed"}
			return e, nil
		}
		e.Posts = append(e.Posts, post)
	}
	switch err := protojson.Unmarshal([]byte(text), thread); {
	case err != nil:
		e.fault = errors.New("the text around the posts was changed: it has a field that is unknown, repeated or malformed")
	case len(e.Posts) > 0 && e.Posts[0].GetWorkflow() != e.Workflow:
		e.fault = errors.New("the workflow was changed: it is not that of the posts")
	}
	e.head = thread.GetHead()
	return e, nil
}
