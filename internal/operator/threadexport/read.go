package threadexport

import (
	"errors"
	"strings"
	"unicode/utf8"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/textfile"
	"github.com/retryledger/retryledger/registry"
)

const blanks = " \t\n"

// Export is a file, as far as it could be read.
type Export struct {
	Workflow string
	// Posts are those before the first that could not be read. They are not yet verified.
	Posts []*pb.Post

	head *pb.ThreadHead
	// fault is what stopped the reading.
	fault error
}

// Read reads an export of any format. It fails only if it cannot tell whose
// thread the file holds; any other change is for [Export.Verify] to name.
//
// What transit does to a file is no change: other line ends, a byte order mark,
// UTF-16 with its mark, and blank space before or after it all.
func Read(data []byte) (*Export, error) {
	text, err := textfile.Decode(data)
	if err != nil || !utf8.ValidString(text) {
		return nil, errors.New("the file is not UTF-8 text: it is no export, or it was saved in another encoding")
	}
	// Among line feeds, a lone carriage return is a change to a post, and must stay to be found.
	if text = strings.ReplaceAll(text, "\r\n", "\n"); !strings.Contains(text, "\n") {
		text = textfile.LF(text)
	}
	switch start := strings.TrimLeft(text, blanks); {
	case start == "":
		return nil, errors.New("the file is empty")
	case start[0] == '{':
		return readJSON(text)
	case strings.Contains(text, version) && start[0] == '<':
		return htmlLayout.read(text)
	case strings.Contains(text, version):
		return markdownLayout.read(text)
	}
	return nil, errNoExport
}

var errNoExport = errors.New("the file does not say " + version + ": it is not from `retryledger thread export`, or it is from a newer release")

// Verify checks the file by itself. If a post is at fault, the error is a
// [*registry.ThreadError] for the first one. A file that somebody has hashed
// anew from a post on passes: only [Export.Compare] shows that.
func (e *Export) Verify() error {
	if e.fault == nil {
		if err := registry.VerifyThread(e.Posts, e.head); err != nil {
			return err
		}
		if n := e.head.GetNumber(); n < uint64(len(e.Posts)) {
			return &registry.ThreadError{Number: n + 1, Fault: "was added: the export says that it ends before it"}
		}
		return nil
	}
	if len(e.Posts) > 0 {
		if err := registry.VerifyThread(e.Posts, nil); err != nil {
			return err
		}
	}
	return e.fault
}

// Compare is Verify, and also checks that the file is the start of the original
// thread, which may have grown since.
func (e *Export) Compare(original []*pb.Post) error {
	if len(e.Posts) > 0 {
		if err := registry.CompareThreads(e.Posts, original); err != nil {
			return err
		}
	}
	return e.Verify()
}
