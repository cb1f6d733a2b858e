package fingerprint

import (
	"errors"
	"mime"
	"strings"
)

// mime/multipart forgives what other readers do not, such as a line feed with no carriage return.
// Only a body that they would all split in the same places is split here.

// maxPartHeader bounds the headers of one part.
const maxPartHeader = 16 << 10

type multipartBody struct {
	formFields
	preamble, epilogue string
}

// parseMultipart splits a body into its parts. Unless it is a form they have no names, and so keep their order.
func parseMultipart(text, boundary string, isForm bool) (body, error) {
	delimiter := "--" + boundary
	count := strings.Count(text, delimiter)
	if count > maxFields+1 {
		return nil, errTooManyFields
	}
	errSplit := errors.New("the multipart body does not split cleanly at its boundary")
	pieces := strings.Split(text, delimiter)
	last, closed := strings.CutPrefix(pieces[count], "--")
	if boundary == "" || count == 0 || !closed || pieces[0] != "" && !strings.HasSuffix(pieces[0], "\r\n") {
		return nil, errSplit
	}
	b := multipartBody{preamble: pieces[0], epilogue: strings.TrimSuffix(last, "\r\n")}
	for _, piece := range pieces[1:count] {
		if !strings.HasPrefix(piece, "\r\n") || !strings.HasSuffix(piece[2:], "\r\n") {
			return nil, errSplit
		}
		f := formField{form: piece[2 : len(piece)-2]}
		if isForm {
			header, value, ok := strings.Cut(f.form, "\r\n\r\n")
			if f.name, f.value = partName(header), value; !ok || f.name == "" {
				return nil, errors.New("a part of the multipart body has no name that can be read")
			}
		}
		b.formFields = append(b.formFields, f)
	}
	return b, nil
}

// partName is the name in a part's one Content-Disposition, or "".
func partName(header string) string {
	if len(header) > maxPartHeader {
		return ""
	}
	var dispositions []string
	for line := range strings.SplitSeq(header, "\r\n") {
		if name, value, _ := strings.Cut(line, ":"); strings.EqualFold(name, "Content-Disposition") {
			dispositions = append(dispositions, value)
		}
	}
	if len(dispositions) != 1 {
		return ""
	}
	_, params, _ := mime.ParseMediaType(dispositions[0])
	return params["name"]
}

func (b multipartBody) canonical(ignore []string) ([]string, bool) {
	form, ok := b.formFields.canonical(ignore)
	return append(form, b.preamble, b.epilogue), ok
}
