package cli

import (
	"bufio"
	"bytes"
	"fmt"
	"io"

	"google.golang.org/protobuf/proto"
)

// jsonList prints an object whose one member is a list, an item at a time.
// The member is there even when the list is empty, and output that was cut
// short is not valid JSON.
type jsonList struct {
	w     *bufio.Writer
	empty bool
}

func newJSONList(w io.Writer, member string) *jsonList {
	l := &jsonList{w: bufio.NewWriter(w), empty: true}
	fmt.Fprintf(l.w, "{\n  %q: [", member)
	return l
}

func (l *jsonList) add(m proto.Message) error {
	var item bytes.Buffer
	if err := printJSON(&item, m); err != nil {
		return err
	}
	separator := ","
	if l.empty {
		separator, l.empty = "", false
	}
	const newLine = "\n    "
	_, err := fmt.Fprintf(l.w, "%s%s%s", separator, newLine, bytes.ReplaceAll(bytes.TrimSpace(item.Bytes()), []byte("\n"), []byte(newLine)))
	return err
}

func (l *jsonList) close() error {
	if !l.empty {
		fmt.Fprint(l.w, "\n  ")
	}
	fmt.Fprint(l.w, "]\n}\n")
	return l.w.Flush()
}

func printList[M proto.Message](w io.Writer, member string, items []M) error {
	l := newJSONList(w, member)
	for _, item := range items {
		if err := l.add(item); err != nil {
			return err
		}
	}
	return l.close()
}
